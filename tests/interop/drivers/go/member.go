package main

import (
	"context"
	"log"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

type memberOptions struct {
	Group, Client, Pattern, Protocol, Assignor, Instance, Rack string
	Topics                                                     []string
	Login                                                      login
	Copies                                                     int
}

var balancers = map[string]kgo.GroupBalancer{
	"range":              kgo.RangeBalancer(),
	"cooperative-sticky": kgo.CooperativeStickyBalancer(),
	// franz-go asks the broker for `uniform` in place of a sticky balancer.
	"uniform": kgo.CooperativeStickyBalancer(),
}

func runMembers(seeds kgo.Opt, options memberOptions) {
	running, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	var members sync.WaitGroup
	for index := range max(options.Copies, 1) {
		client, err := kgo.NewClient(append(options.settings(index), options.Login.settings(seeds)...)...)
		check(err)
		members.Go(func() { consume(running, client) })
	}
	members.Wait()
}

func consume(running context.Context, client *kgo.Client) {
	defer client.Close()
	for running.Err() == nil {
		fetches := client.PollFetches(running)
		fetches.EachError(func(topic string, partition int32, err error) {
			if running.Err() == nil {
				log.Printf("fetching %s %d: %v", topic, partition, err)
			}
		})
		fetches.EachRecord(func(record *kgo.Record) {
			emit(fields{
				"event": "record", "topic": record.Topic, "partition": record.Partition,
				"offset": record.Offset, "key": text(record.Key), "value": text(record.Value),
			})
			client.MarkCommitRecords(record)
		})
	}
}

func (o memberOptions) settings(index int) []kgo.Opt {
	report := func(event string) func(context.Context, *kgo.Client, map[string][]int32) {
		return func(_ context.Context, _ *kgo.Client, partitions map[string][]int32) {
			emit(fields{"event": event, "partitions": partitions, "copy": index})
		}
	}
	settings := []kgo.Opt{
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)),
		kgo.ClientID(o.Client),
		kgo.ConsumerGroup(o.Group),
		kgo.Balancers(balancers[o.Assignor]),
		kgo.AutoCommitMarks(),
		kgo.AutoCommitInterval(100 * time.Millisecond),
		kgo.OnPartitionsAssigned(report("assigned")),
		kgo.OnPartitionsLost(report("revoked")),
		kgo.OnPartitionsRevoked(func(ctx context.Context, client *kgo.Client, partitions map[string][]int32) {
			if err := client.CommitMarkedOffsets(ctx); err != nil {
				log.Printf("left for the next owner: %v", err)
			}
			report("revoked")(ctx, client, partitions)
		}),
	}
	// A crowd keeps the default pace, lest it starve the brokers of a small machine.
	if o.Copies <= 1 {
		settings = append(settings,
			kgo.HeartbeatInterval(200*time.Millisecond),
			kgo.FetchMaxWait(500*time.Millisecond),
			kgo.MetadataMinAge(250*time.Millisecond))
	}
	if o.Pattern != "" {
		settings = append(settings,
			kgo.ConsumeRegex(), kgo.ConsumeTopics(o.Pattern), kgo.MetadataMaxAge(time.Second))
	} else {
		settings = append(settings, kgo.ConsumeTopics(o.Topics...))
	}
	if o.Protocol == "consumer" {
		settings = append(settings, kgo.ServerSideBalancer())
	}
	if o.Instance != "" {
		settings = append(settings, kgo.InstanceID(o.Instance))
	}
	if o.Rack != "" {
		settings = append(settings, kgo.Rack(o.Rack), kgo.WithHooks(fetchReporter{}))
	}
	return settings
}

type fetchReporter struct{}

func (fetchReporter) OnFetchBatchRead(broker kgo.BrokerMetadata, _ string, _ int32, _ kgo.FetchBatchMetrics) {
	emit(fields{"event": "fetched", "broker": broker.NodeID})
}

func text(bytes []byte) any {
	if bytes == nil {
		return nil
	}
	return string(bytes)
}
