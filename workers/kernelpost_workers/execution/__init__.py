"""Runs jobs inside an executor process, which owns one device and which its supervisor may kill at any time."""
