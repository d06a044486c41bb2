extends: tweets
data: {path: data/mine/posts.csv, shift: null}
