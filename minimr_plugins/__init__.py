"""The plugins that come with minimr."""
