"""OpenAI's HTTP interface over one engine. It needs the extra `serve`."""
