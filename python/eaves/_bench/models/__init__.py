"""Whole models of transformers as jobs to time."""
