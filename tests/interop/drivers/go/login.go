package main

import (
	"crypto/tls"
	"crypto/x509"
	"os"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

// login holds settings under librdkafka's names.
type login map[string]string

func (l login) settings(seeds kgo.Opt) []kgo.Opt {
	if l == nil {
		return []kgo.Opt{seeds}
	}
	settings := []kgo.Opt{kgo.SeedBrokers(strings.Split(l["bootstrap.servers"], ",")...)}
	if l["ssl.ca.location"] != "" {
		settings = append(settings, kgo.DialTLSConfig(l.tls()))
	}
	user, password := l["sasl.username"], l["sasl.password"]
	switch l["sasl.mechanism"] {
	case "PLAIN":
		settings = append(settings, kgo.SASL(plain.Auth{User: user, Pass: password}.AsMechanism()))
	case "SCRAM-SHA-256":
		settings = append(settings, kgo.SASL(scram.Auth{User: user, Pass: password}.AsSha256Mechanism()))
	case "SCRAM-SHA-512":
		settings = append(settings, kgo.SASL(scram.Auth{User: user, Pass: password}.AsSha512Mechanism()))
	}
	return settings
}

func (l login) tls() *tls.Config {
	authorities, err := os.ReadFile(l["ssl.ca.location"])
	check(err)
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AppendCertsFromPEM(authorities)
	if l["ssl.key.location"] != "" {
		pair, err := tls.LoadX509KeyPair(l["ssl.certificate.location"], l["ssl.key.location"])
		check(err)
		config.Certificates = []tls.Certificate{pair}
	}
	return config
}
