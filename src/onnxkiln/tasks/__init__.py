"""Text, audio and tables: what people have, on its way into a session and out again."""
