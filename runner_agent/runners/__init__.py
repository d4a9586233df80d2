"""Runner slots: each serves a CI pool with the service's own runner, behind a fence."""
