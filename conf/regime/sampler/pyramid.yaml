pyramid: {stages: 3}
steps: [1, 1, 2]
shift: null
count: stock
amplify: false
