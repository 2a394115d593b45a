"""The code that the tests share. CONTRIBUTING.md says what each module is for."""
