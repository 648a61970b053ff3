"""The HTTP API and the playground. A process keeps no job state, so any process can serve any request."""
