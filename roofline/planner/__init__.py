"""Turns a Job into a Plan."""
