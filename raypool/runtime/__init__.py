"""Calls and streams between actors."""
