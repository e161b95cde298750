"""The cliff study: a sweep by replay, a diagnosis by depth and a recommendation."""
