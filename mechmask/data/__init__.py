"""Records, protected spans, tokens and their mask, and the generated data sets."""
