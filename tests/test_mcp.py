"""`ctprep mcp`, as the official SDK's client sees it."""

import os
import sys
from pathlib import Path

import anyio
import measured_folders
from helpers import needs, table
from measured_folders import BARE, FULL


def test_a_real_client_lists_and_calls_the_skills(tmp_path_factory, tmp_path):
    mcp, folder = needs("mcp"), measured_folders.copy(tmp_path_factory, tmp_path)
    command = str(Path(sys.executable).with_name("ctprep"))
    volumes = {row["case"]: row["liver_ml"] for row in table(folder / "cases.csv")}

    async def talk():
        server = mcp.StdioServerParameters(command=command, args=["mcp", str(folder)], env=dict(os.environ))
        async with mcp.Client(server, read_timeout_seconds=120) as client:
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert tools["tumor_diameter"].input_schema["required"] == ["case"]
            assert "case" not in tools["rank_cases"].input_schema["properties"]
            assert all(tool.annotations.read_only_hint for tool in tools.values())

            ranked = await client.call_tool("rank_cases", {"column": "liver_ml"})
            assert ranked.structured_content["data"]["ranking"][0]["case"] == FULL
            for reused in (False, True):
                found = (await client.call_tool("liver_analysis", {"case": FULL})).structured_content
                assert (found["data"]["liver_ml"], found["reused"]) == (float(volumes[FULL]), reused)
            assert (found["mask_version"], found["grid"]["shape_zyx"]) == (0, [22, 36, 60])

            for name, given, words in (("tumor_diameter", {"case": BARE}, "no tumour mask"), ("save", {}, "No skill")):
                refused = await client.call_tool(name, given)
                assert refused.is_error
                assert words in refused.content[0].text

    anyio.run(talk)
