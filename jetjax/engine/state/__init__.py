"""What an engine holds: slots, their mirror on the host, the KV cache and the weights."""
