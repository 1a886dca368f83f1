"""The workspace: a results folder in the browser, its skills, the agent and the MCP server."""
