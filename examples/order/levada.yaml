# levada dev examples/order
# levada invoke order --detach --input '{"item": "kettle", "price": 250}'
# levada signal RUN approval '{"approved": true}'
name: order
description: Charges for an order and ships it. If it is refused or cannot ship, the charge is refunded.
defaults:
  retry: {attempts: 5, errors: [OperationalError, crashed]}
functions:
  charge: {handler: shop.charge}
  ship: {handler: shop.ship}
  refund: {handler: shop.refund}
steps:
  - try:
      - call: charge
        with:
          amount: ${ input.price }
      - switch:
          - when: ${ input.price >= 100 }
            steps:
              - id: review
                wait: approval
                timeout: 3d
              - switch:
                  - when: ${ !review.approved }
                    steps:
                      - fail: {type: Refused, message: the order was not approved}
      - call: ship
        with:
          item: ${ input.item }
    # Not `catch`, which a cancel would pass by. A redrive begins again at the charge.
    finally:
      - switch:
          - when: ${ error != null }
            steps:
              - call: refund
