"""Which features tell bodies of text apart."""
