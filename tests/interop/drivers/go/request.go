package main

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
)

type request struct {
	Op, Topic, Group, Codec string
	Partitions              int32
	PauseMs                 int `json:"pause_ms"`
	Login                   login
	Offset                  int64
	Offsets                 map[int32]int64
	Config                  map[string]*string
	Records                 []struct {
		Partition int32
		Key       string
		Value     *string
	}
}

var codecs = map[string]kgo.CompressionCodec{
	"none":   kgo.NoCompression(),
	"gzip":   kgo.GzipCompression(),
	"snappy": kgo.SnappyCompression(),
	"lz4":    kgo.Lz4Compression(),
	"zstd":   kgo.ZstdCompression(),
}

func (r request) answer(seeds kgo.Opt) (any, error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	client, err := kgo.NewClient(append(r.Login.settings(seeds),
		kgo.ProducerBatchCompression(codecs[r.Codec]), kgo.RecordPartitioner(kgo.ManualPartitioner()))...)
	if err != nil {
		return nil, err
	}
	defer client.Close()
	if r.Op == "produce" {
		return nil, r.produce(ctx, client)
	}
	if r.Group != "" || r.Op == "groups" {
		return r.administerGroups(ctx, kadm.NewClient(client))
	}
	return r.administerTopics(ctx, kadm.NewClient(client))
}

func (r request) produce(ctx context.Context, client *kgo.Client) error {
	var records []*kgo.Record
	for _, given := range r.Records {
		record := &kgo.Record{Topic: r.Topic, Partition: given.Partition, Key: []byte(given.Key)}
		if given.Value != nil {
			record.Value = []byte(*given.Value)
		}
		records = append(records, record)
	}
	if r.PauseMs == 0 {
		return client.ProduceSync(ctx, records...).FirstErr()
	}
	answers := kgo.AbortingFirstErrPromise(client)
	for _, record := range records {
		client.Produce(ctx, record, answers.Promise())
		time.Sleep(time.Duration(r.PauseMs) * time.Millisecond)
	}
	return answers.Err()
}

func (r request) administerTopics(ctx context.Context, admin *kadm.Client) (any, error) {
	switch r.Op {
	case "topics":
		topics, err := admin.ListTopics(ctx)
		sizes := fields{}
		for name, topic := range topics {
			sizes[name] = len(topic.Partitions)
		}
		return sizes, err
	case "create_topic":
		_, err := admin.CreateTopic(ctx, r.Partitions, 3, r.Config, r.Topic)
		return nil, err
	case "add_partitions":
		answers, err := admin.UpdatePartitions(ctx, int(r.Partitions), r.Topic)
		return nil, cmp.Or(err, answers.Error())
	case "describe_config":
		answers, err := admin.DescribeTopicConfigs(ctx, r.Topic)
		answer, missing := answers.On(r.Topic, nil)
		values := fields{}
		for _, config := range answer.Configs {
			values[config.Key] = config.Value
		}
		return values, cmp.Or(err, missing, answer.Err)
	case "alter_config":
		var changes []kadm.AlterConfig
		for key, value := range r.Config {
			changes = append(changes, kadm.AlterConfig{Name: key, Value: value})
		}
		answers, err := admin.AlterTopicConfigs(ctx, changes, r.Topic)
		answer, missing := answers.On(r.Topic, nil)
		return nil, cmp.Or(err, missing, answer.Err)
	case "delete_records":
		var starts kadm.Offsets
		starts.AddOffset(r.Topic, 0, r.Offset, -1)
		answers, err := admin.DeleteRecords(ctx, starts)
		answer := answers[r.Topic][0]
		return answer.LowWatermark, cmp.Or(err, answer.Err)
	case "delete_topic":
		_, err := admin.DeleteTopic(ctx, r.Topic)
		return nil, err
	}
	return nil, fmt.Errorf("unknown request: %s", r.Op)
}

func (r request) administerGroups(ctx context.Context, admin *kadm.Client) (any, error) {
	switch r.Op {
	case "groups":
		groups, err := admin.ListGroups(ctx)
		return groups.Groups(), err
	case "describe_group":
		groups, err := admin.DescribeGroups(ctx, r.Group)
		clients := []string{}
		for _, member := range groups[r.Group].Members {
			clients = append(clients, member.ClientID)
		}
		return fields{"state": groups[r.Group].State, "clients": clients}, cmp.Or(err, groups.Error())
	case "group_offsets":
		answers, err := admin.FetchOffsets(ctx, r.Group)
		offsets := map[int32]int64{}
		for partition, answer := range answers[r.Topic] {
			offsets[partition] = answer.At
		}
		return offsets, cmp.Or(err, answers.Error())
	case "inspect_group":
		return inspect(ctx, admin, r.Group)
	case "coordinator":
		answer := admin.FindGroupCoordinators(ctx, r.Group)[r.Group]
		return answer.NodeID, answer.Err
	case "commit":
		var offsets kadm.Offsets
		for partition, offset := range r.Offsets {
			offsets.AddOffset(r.Topic, partition, offset, -1)
		}
		return nil, admin.CommitAllOffsets(ctx, r.Group, offsets)
	case "delete_offsets":
		answers, err := admin.DeleteOffsets(ctx, r.Group, kadm.TopicsSet{r.Topic: {0: {}}})
		return nil, cmp.Or(err, answers[r.Topic][0])
	case "delete_group":
		_, err := admin.DeleteGroup(ctx, r.Group)
		return nil, err
	}
	return nil, fmt.Errorf("unknown request: %s", r.Op)
}
