def every_schedule(blueprint, batch):
    """Lists of launches which, between them, run every kernel of a blueprint."""
    for team in blueprint.team_tiles:
        yield [blueprint.single_launch(team)]
    for variant in range(max(map(len, blueprint.step_tiles))):
        yield [
            blueprint.step_launch(index, min(variant, len(tiles) - 1), batch)
            for index, tiles in enumerate(blueprint.step_tiles)
        ]
