"""Read-only queries on tensor IR. Nothing here changes a program or depends on a backend."""
