"""The latency model: instruction costs, the engine schedule and the fabric between chips."""
