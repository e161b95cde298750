"""From recordings to answers: replay, the diagnosis, the recommendation and reports."""
