"""The chat template that is shipped."""

# Roles are ordinary text and a turn ends with the tokenizer's own end token, so no tokenizer lacks anything.
_PLAIN = """\
{{- bos_token if bos_token is defined and bos_token != eos_token -}}
{%- if tools -%}
    {{- 'Tools:\\n' + tools | tojson + eos_token -}}
{%- endif -%}
{%- for message in messages -%}
    {{- message.role | capitalize + ':\\n' + (message.content or '') -}}
    {%- for call in message.tool_calls or [] -%}
        {{- '\\n' if message.content or not loop.first -}}
        {{- 'Call: ' + {'name': call.function.name, 'arguments': call.function.arguments} | tojson -}}
    {%- endfor -%}
    {{- eos_token -}}
{%- endfor -%}
{{- 'Assistant:\\n' if add_generation_prompt -}}
"""

SHIPPED_TEMPLATES = {"plain": _PLAIN}
