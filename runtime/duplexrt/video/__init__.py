"""Video input: frames from cameras and files, timestamped on the audio clock."""
