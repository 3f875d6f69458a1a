"""The parts of sampling that all back ends share: the noise, and grammars."""
