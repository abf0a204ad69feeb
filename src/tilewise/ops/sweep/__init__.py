"""Row-by-row recurrences: `@tw.sweep` and `tw.backtrack`."""
