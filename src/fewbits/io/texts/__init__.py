"""Text and chats for language models and sequence models, from files or from memory."""
