"""Recognize how a detector lays out its outputs, and decode them into detections."""
