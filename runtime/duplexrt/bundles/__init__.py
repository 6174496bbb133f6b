"""The bundle format that export writes, and the profiles that name the models to export."""
