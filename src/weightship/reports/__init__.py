"""What people are told about releases, runs and datasets. Nothing here imports torch or Prefect.

Start at sections.py: a report is made of `Section`s, which render for a terminal and as Markdown
for Prefect. release.py has the sections that describe one release. `show` prints those, runs.py
puts them into the report of a run, and page.py fills the HTML template with them. listing.py
tabulates several releases. The commands and the flows only print or attach the result.
"""
