version: v2
lint:
  use: [STANDARD, COMMENTS]
  except:
    - SERVICE_SUFFIX # users call specserve.v1.Orchestrator
    # Generate and GenerateStream share their messages, as do the two model services.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
