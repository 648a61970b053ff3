"""Converts a request's bytes into validated jobs. A rejected request leaves nothing in the store.

`bodies` reads the body, with `multipart` and `files`. `dispatch` then runs `validation`, which uses `parsing` and
`binding`, on the event loop or in the `process_pool`.
"""
