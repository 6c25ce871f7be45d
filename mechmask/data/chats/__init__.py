"""Chats: from a row of any usual shape to messages, and from those to text, through the model's own template."""
