"""What joins vLLM to plait. Only `engine` and `environment` may be imported before vLLM is set up."""
