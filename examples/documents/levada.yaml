# levada run examples/documents --file documents=FOLDER --save out
#
# With API_URL set, each summary comes from a POST to that address.
name: documents
description: Embeds and summarises documents, and finds the nearest to each.
defaults: {memory: 512Mi}
functions:
  embed: {handler: pipeline.embed}
  summarise:
    handler: pipeline.summarise
    calls_per_instance: 50
    timeout: 30s
    retry: {attempts: 3, errors: [TransportError, timeout]}
  index: {handler: pipeline.index}
steps:
  - parallel:
      - id: vectors
        foreach: ${ input.documents }
        as: documents
        batch: 32
        steps:
          - call: embed
            with:
              texts: ${ documents.map(document, document.data) }
      - id: summaries
        foreach: ${ input.documents }
        as: document
        concurrency: 50
        steps:
          - call: summarise
            with:
              name: ${ document.name }
              text: ${ document.data }
  - call: index
    with:
      batches: ${ vectors }
      summaries: ${ summaries }
