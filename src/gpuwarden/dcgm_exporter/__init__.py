"""From dcgm-exporter's flags, variables and files to the settings of the agent."""
