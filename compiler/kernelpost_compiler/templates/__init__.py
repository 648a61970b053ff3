"""The parts of templates that every backend shares. The backends' own templates extend these."""
