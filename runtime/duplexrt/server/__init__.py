"""The HTTP and WebSocket server of `duplexrt serve`. It uses only the public Assistant and Conversation API."""
