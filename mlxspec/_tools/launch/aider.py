"""aider. Its flags win over its config files and over .env files, which win over the environment."""

from .setup import TIMEOUT_SECONDS, AgentSetup, Session


def configure(session: Session) -> AgentSetup:
    endpoint = session.endpoint
    name = f"openai/{endpoint.model}"
    url = f"{endpoint.url}/v1"
    metadata = {
        "litellm_provider": "openai",
        "mode": "chat",
        "supports_vision": endpoint.can_see,
        "max_input_tokens": endpoint.context,
        "max_output_tokens": endpoint.output_tokens,
        "input_cost_per_token": 0,
        "output_cost_per_token": 0,
    }
    # These go into every call of every model, even one that an alias or /model chose.
    parameters = {
        "model": name,
        "custom_llm_provider": "openai",
        "api_base": url,
        "base_url": url,
        "api_key": endpoint.api_key,
        "extra_headers": endpoint.headers,
        "temperature": None,  # aider asks for 0 unless told otherwise.
    }
    settings = [{"name": "aider/extra_params", "extra_params": parameters}]
    # /voice does not use those parameters. It sends the recording and the chat's last messages to this address.
    variables = {"OPENAI_BASE_URL": url} | endpoint.without_proxy
    flags = [
        f"--model={name}",
        f"--weak-model={name}",
        f"--editor-model={name}",
        f"--openai-api-base={url}",
        f"--timeout={TIMEOUT_SECONDS}",
        f"--model-metadata-file={session.write_json('metadata.json', {name: metadata})}",
        f"--model-settings-file={session.write_json('settings.yml', settings)}",
        *(f"--set-env={variable}={value}" for variable, value in variables.items()),
        "--verify-ssl",  # Without this, aider chooses a proxy before it reads --set-env.
    ]
    # LiteLLM would otherwise fetch a price list that does not have this model.
    environment = {"OPENAI_API_KEY": endpoint.api_key, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    return AgentSetup(environment | variables, [*flags, *session.arguments])
