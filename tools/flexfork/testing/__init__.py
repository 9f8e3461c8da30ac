"""For users and CI: the suites, and proofs that tests depend on their patches."""
