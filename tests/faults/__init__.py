"""Failures injected into the real daemon, and loads whose every answer is checked."""
