package main

import (
	"cmp"
	"context"

	"github.com/twmb/franz-go/pkg/kadm"
)

// inspect describes a group of either protocol in one shape.
func inspect(ctx context.Context, admin *kadm.Client, name string) (fields, error) {
	members := []fields{}
	modern, err := admin.DescribeConsumerGroups(ctx, name)
	if group := modern[name]; err == nil && group.Err == nil {
		for _, member := range group.Members {
			members = append(members, fields{"instance": member.InstanceID, "partitions": numbers(member.Assignment)})
		}
		return fields{"protocol": "consumer", "state": group.State, "assignor": group.AssignorName, "members": members}, nil
	}
	classic, err := admin.DescribeGroups(ctx, name)
	group := classic[name]
	for _, member := range group.Members {
		var assignment kadm.TopicsSet
		if assigned, ok := member.Assigned.AsConsumer(); ok {
			for _, topic := range assigned.Topics {
				assignment.Add(topic.Topic, topic.Partitions...)
			}
		}
		members = append(members, fields{"instance": member.InstanceID, "partitions": numbers(assignment)})
	}
	return fields{"protocol": "classic", "state": group.State, "assignor": group.Protocol, "members": members},
		cmp.Or(err, group.Err)
}

func numbers(assignment kadm.TopicsSet) []int32 {
	all := []int32{}
	assignment.Each(func(_ string, partition int32) { all = append(all, partition) })
	return all
}
