# Goes in the rules' repository as .github/workflows/block-list.yml, with update.sh in .github/.
# Commit a first copy of the list, and set the variable FWAGENT_DEB_URL to where you publish the package.
name: block list
on:
  schedule:
    - cron: "17 4 * * *"
  workflow_dispatch:
permissions:
  contents: write

jobs:
  update:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - name: Install fwagent
        env:
          URL: ${{ vars.FWAGENT_DEB_URL }}
        run: curl -fsSLo /tmp/fwagent.deb "$URL" && sudo dpkg -i /tmp/fwagent.deb
      - name: Update the list
        run: |
          git config user.name "Block list job"
          git config user.email block-list@example.org
          sh .github/update.sh https://www.spamhaus.org/drop/drop_v4.json lists/drop.json
          git push
