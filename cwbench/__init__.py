"""Post-hoc concept probes against Concept Whitening, on equal terms."""
