"""From tokens to text: detokenizing, stop strings, grammars and the reasoning trigger."""
