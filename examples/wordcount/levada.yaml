# Counts the words in a folder of texts. From the repository's root:
#   levada run examples/wordcount --file books=examples/wordcount/texts
name: wordcount
description: Counts the words of each book side by side, then merges the counts.
functions:
  count: {handler: words.count}
  merge: {handler: words.merge}
steps:
  - id: counts
    foreach: ${ input.books }
    as: book
    steps:
      - call: count
        with:
          text: ${ book.data }
  - call: merge
    with:
      counts: ${ counts }
      top: ${ input.?top.orValue(10) }
