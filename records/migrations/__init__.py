"""All that is known of earlier releases' formats. Stored files are left as they are, and converted as they are read."""
