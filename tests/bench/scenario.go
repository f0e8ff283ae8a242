package main

import "time"

// scenarios is every scenario, in the order of the table.
var scenarios = []scenario{
	lifeScenario,
	unsharedLifeScenario,
	loginStormScenario(),
	fewWatchesScenario,
	singleKeysScenario,
	issuerScenario,
	reconnectScenario,
	loginsScenario(simpleTokens),
	loginsScenario(jwtTokens),
	tenantScenario(simpleTokens),
	tenantScenario(jwtTokens),
	connectionsScenario("connections-tls", true, 1.0/4),
	handshakesScenario,
	sparseScenario("sparse-tls", true, 0.55),
	spreadMillionScenario,
	streamStormScenario,
	keysScenario,
	prefixesScenario,
	tenMillionScenario,
	stormScenario("storm-200k", 200_000),
	stormScenario("storm-1m", 1_000_000),
	spreadScenario,
	deleteScenario("delete", "one delete of 200,000 keys under a prev_kv watch, beside a live watcher", 200_000, 1),
	deleteScenario("delete-nested", "one delete of 30,000 keys under 40 nested prev_kv ranges, beside a live watcher", 30_000, 40),
	replayStalledScenario,
	oneKeyScenario,
	wavesScenario,
	behindScenario,
	heavyWritesScenario,
	diskScenario,
	fanoutScenario,
	sparseScenario("sparse", false, 0.8),
	connectionsScenario("connections", false, 1.0/6),
	streamsScenario,
	reloadScenario,
	passthroughScenario,
	mirrorReadsScenario,
	listScenario,
	bigListsScenario("big-lists", "upstream"),
	bigListsScenario("big-lists-mirror", "mirror"),
	snapshotsScenario,
	busySnapshotsScenario,
	distinctSnapshotsScenario,
	longPollsScenario,
	mintScenario,
	noisyScenario,
	accountsScenario,
	lookingScenario,
	seedScenario,
	readerSeedScenario,
	onePrefixScenario,
	gapScenario,
	warmScenario,
	stalledScenario,
	recoveryScenario,
	keepAlivesScenario(false),
	keepAlivesScenario(true),
	leasesHeldScenario(false),
	leasesHeldScenario(true),
	distantHoldersScenario(2 * time.Millisecond),
	distantHoldersScenario(10 * time.Millisecond),
	distantHoldersScenario(40 * time.Millisecond),
	routingScenario,
}

// A peer is a server that clients can be pointed at.
type peer string

const (
	proxy     peer = "proxy"
	etcd      peer = "etcd"
	grpcProxy peer = "grpc-proxy"
	// released is the proxy as it was last released.
	released peer = "released"
)

var (
	allPeers = []peer{proxy, etcd, grpcProxy, released}
	// usualPeers are those of a scenario that any server can run.
	usualPeers = []peer{proxy, etcd, grpcProxy}
)

// A scenario is one load, run once for each of its peers.
type scenario struct {
	name  string
	about string
	peers []peer
	// tls has clients reach the peer over TLS. grpc-proxy is not set up for that.
	tls bool
	// tokens turns auth on. The proxy is then a user that may only read.
	tokens tokenKind
	// measures are its rows in the table.
	measures []measure
	// run starts with a fresh etcd and nothing in front of it: see trial.serve.
	run func(*trial)
}

// A measure is one quantity that a scenario records.
type measure struct {
	Name string `json:"name"`
	Unit unit   `json:"unit"`
	// Grows says that the quantity only rises as a phase goes on, so that what
	// a capped trial reached is a lower bound.
	Grows  bool    `json:"grows,omitempty"`
	Target *target `json:"target,omitempty"`
}

// A unit is what a figure counts.
type unit string

const (
	inBytes   unit = "bytes"
	inSeconds unit = "seconds"
	perSecond unit = "per second"
	inTimes   unit = "times"
	asCount   unit = "count"
)

// A target bounds the proxy's figure by Factor times Peer's figure, plus Plus.
// Without a Peer the bound is Plus alone.
type target struct {
	Peer    peer    `json:"peer,omitempty"`
	Factor  float64 `json:"factor,omitempty"`
	Plus    float64 `json:"plus,omitempty"`
	AtLeast bool    `json:"at_least,omitempty"`
}

func atMost(factor float64, of peer) *target { return &target{Peer: of, Factor: factor} }
func within(margin float64, of peer) *target { return &target{Peer: of, Factor: 1, Plus: margin} }
func upTo(limit float64) *target             { return &target{Plus: limit} }

func atLeast(factor float64, of peer) *target {
	return &target{Peer: of, Factor: factor, AtLeast: true}
}

func (t *target) limit(peerValue float64) float64 { return t.Factor*peerValue + t.Plus }
