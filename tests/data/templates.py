"""Small chat templates, each with one habit of a real family."""

_CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
_TOOLS = "{{ tools | tojson if tools }}"
_LAST = "loop.last and m.role == 'assistant'"


def _template(body, before="", head="<turn>{{ m.role }}:", end="<end>", prompt="<turn>assistant:", which=""):
    turns = "{% for m in messages " + which + " %}" + head + body + end + "{% endfor %}"
    return before + turns + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


TEMPLATES = {
    "bare": _template("{{ m.content }}"),
    "faithful": _template(
        "{{ m.name ~ '|' if m.name }}{{ m.reasoning_content }}{{ m.content | trim }}" + _CALLS, _TOOLS + "{{ mood }}"
    ),
    "no-system": _template("{{ m.content }}", which="if m.role != 'system'"),
    "clipping": _template("{{ m.content[:12] }}"),
    "careless": _template(
        "{{ m.content if m.role != 'tool' }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}"
    ),
    "escaping": _template("{{ m.content | tojson(ensure_ascii=true) if m.role == 'user' else m.content }}"),
    "last-thought": _template(
        "{% if " + _LAST + " %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}" + _CALLS, _TOOLS
    ),
    "always-thinking": _template(
        "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    ),
    "stripping": _template("{{ m.content.split('</think>')[-1] }}", prompt="<turn>assistant:<think>"),
    "channels": _template(
        "{{ m.thinking + '<end>' if " + _LAST + " and m.thinking }}{{ m.content }}",
        end="{{ '<return>' if " + _LAST + " else '<end>' }}",
    ),
    "moody": _template("{{ m.content }}", "{{ strftime_now('%d %b %Y') }} {{ mood | default('plain') }}"),
    "numbering": _template(
        "{{ m.content }}" + _CALLS, _TOOLS, head="#{{ loop.index }}<turn>{{ m.role }} says:", prompt=""
    ),
    "arguments-as-text": _template(
        "{% if m.content is none %}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
        "{% else %}{{ m.content }}{% endif %}",
        _TOOLS,
    ),
    "alternating": _template(
        "{{ m.content }}" + _CALLS,
        "{% set said = messages | rejectattr('tool_calls') | map(attribute='role') | reject('eq', 'tool') | join %}"
        "{{ raise_exception('roles must alternate') if 'assistantassistant' in said }}"
        "{% set questions = messages | selectattr('role', 'eq', 'user') | list %}",
        head="{{ tools | tojson if tools and m is sameas questions[-1] }}<turn>{{ m.role }}:",
    ),
    "next-role": _template(
        "{{ m.content }}" + _CALLS,
        _TOOLS,
        head="{{ {'user': '<end>', 'tool': '<return>', 'assistant': '<turn>', 'system': '<s>'}[m.role] }}",
        end="",
        prompt="<turn>",
    ),
    "endless": _template("{{ m.content }}", head="{{ m.role }}: ", end=";", prompt="assistant: "),
    "broken": "{{ raise_exception('no') }}",
}
WITH_CALLS = {"faithful", "last-thought", "numbering", "arguments-as-text", "alternating", "next-role"}
"""Those that write tool calls whole."""
