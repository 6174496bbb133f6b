"""The kiosk page: its static files and its WebSocket handler."""
