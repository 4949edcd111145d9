"""The built-in methods: one in each file, in folders by family. The maths that they share is in `ops`."""

from feddg.core.registry import Entry, Registry

METHODS = Registry(
    "method",
    {
        "fedavg": Entry("feddg.methods.aggregators.fedavg:FedAvg", "Average the clients' weights"),
        "fedadam": Entry("feddg.methods.aggregators.fedadam:FedAdam", "Step the server's weights by Adam"),
        "fedomg": Entry("feddg.methods.aggregators.fedomg:FedOMG", "Take the update that best suits the worst client"),
        "ga": Entry("feddg.methods.aggregators.ga:GA", "Give more weight to clients that averaging hurts"),
        "csac": Entry("feddg.methods.aggregators.csac:CSAC", "Weigh outlying layers more, and calibrate features"),
        "scaffold": Entry("feddg.methods.aggregators.scaffold:Scaffold", "Correct each step for the client's drift"),
        "csa": Entry("feddg.methods.mcsad.csa:CSA", "MCSAD: train on styles that confuse every client's head"),
        "supcon": Entry("feddg.methods.mcsad.supcon:SupCon", "MCSAD: pull the features of each class together"),
        "cdrm": Entry("feddg.methods.mcsad.cdrm:CDRM", "MCSAD: match the class relations of all clients' heads"),
        "kl": Entry("feddg.methods.mcsad.kl:KL", "Match each sample's prediction to that of all clients' heads"),
        "cofc": Entry("feddg.methods.mcsad.cofc:CoFC", "Make the features suit the other clients' frozen heads"),
        "heads": Entry("feddg.methods.mcsad.heads:Heads", "Pass each client's head to the others"),
        "fedprox": Entry("feddg.methods.federated.fedprox:FedProx", "Keep local weights near the server's"),
        "fedsam": Entry("feddg.methods.federated.fedsam:FedSAM", "Take each gradient a little way uphill"),
        "fedsr": Entry("feddg.methods.federated.fedsr:FedSR", "Learn a short, noisy representation"),
        "fediir": Entry("feddg.methods.federated.fediir:FedIIR", "Keep each head's gradient near the clients' mean"),
        "fedbn": Entry("feddg.methods.federated.fedbn:FedBN", "Train with BatchNorm layers of the client's own"),
        "swad": Entry("feddg.methods.federated.swad:SWAD", "Average the weights while validation loss is flat"),
        "copa": Entry("feddg.methods.federated.copa:COPA", "Train a head for each client, with hybrid normalisation"),
        "elcfs": Entry("feddg.methods.federated.elcfs:ELCFS", "Train on other clients' low frequencies"),
        "ccst": Entry("feddg.methods.federated.ccst:CCST", "Give images the styles of other clients"),
        "stablefdg": Entry(
            "feddg.methods.federated.stablefdg:StableFDG", "Share styles, and explore beyond them", version=2
        ),
        "fadh": Entry("feddg.methods.federated.fadh:FADH", "Train on generated images that the global model fails on"),
        "mixstyle": Entry("feddg.methods.augmenting.mixstyle:MixStyle", "Mix feature styles within a batch"),
        "efdmix": Entry("feddg.methods.augmenting.efdmix:EFDMix", "Mix whole feature distributions within a batch"),
        "dsu": Entry("feddg.methods.augmenting.dsu:DSU", "Add noise to feature styles"),
        "advstyle": Entry("feddg.methods.augmenting.advstyle:AdvStyle", "Change image colours against the model"),
        "am": Entry("feddg.methods.augmenting.am:AM", "Mix Fourier amplitudes within a batch"),
        "randaug": Entry("feddg.methods.augmenting.randaug:RandAug", "Apply RandAugment to the images"),
        "rsc": Entry(
            "feddg.methods.augmenting.rsc:RSC", "Hide the features that a prediction relies on most", version=2
        ),
        "mirror": Entry("feddg.methods.augmenting.mirror:Mirror", "Add each image's mirror image to its batch"),
        "shift": Entry("feddg.methods.augmenting.shift:Shift", "Vary scale, sharpness, stain and light"),
        "survey": Entry("feddg.methods.augmenting.survey:Survey", "Find which shifts keep the label, and use those"),
        "jigen": Entry("feddg.methods.centralized.jigen:JiGen", "Also solve jigsaw puzzles", version=2),
        "eisnet": Entry(
            "feddg.methods.centralized.eisnet:EISNet", "JiGen, and a triplet loss against a queue", version=2
        ),
        "masf": Entry(
            "feddg.methods.centralized.masf:MASF", "Meta-learn class relations that hold across sources", version=2
        ),
        "dael": Entry(
            "feddg.methods.centralized.dael:DAEL", "Train a head for each source, which teaches the others", version=2
        ),
        "ddaig": Entry(
            "feddg.methods.centralized.ddaig:DDAIG", "Learn a perturbation that hides the domain", version=2
        ),
        "l2aot": Entry("feddg.methods.centralized.l2aot:L2AOT", "Generate new domains, far from the sources"),
        "fact": Entry(
            "feddg.methods.centralized.fact:FACT", "Mix amplitudes, and agree with an EMA teacher", version=2
        ),
        "styleneophile": Entry("feddg.methods.centralized.styleneophile:StyleNeophile", "Train on made-up styles"),
        "i2adr": Entry("feddg.methods.centralized.i2adr:I2ADR", "Diversify the model's attention"),
        "domaindrop": Entry(
            "feddg.methods.centralized.domaindrop:DomainDrop", "Drop channels that reveal the domain", version=2
        ),
        "clip": Entry("feddg.methods.training.gradient_clipping:Clip", "Clip the gradient's norm"),
        "balanced": Entry("feddg.methods.training.balanced:Balanced", "Train as if the classes were equally common"),
        "distill": Entry(
            "feddg.methods.training.distill:Distill", "Regress Agglomerator's state onto mask embeddings first"
        ),
        "teacher": Entry(
            "feddg.methods.training.teacher:Teacher", "Distil a frozen encoder into a small model", version=2
        ),
        "styles": Entry("feddg.methods.federated.styles:Styles", "Pass each client's styles to the others"),
        "ridge": Entry("feddg.methods.closed_form.ridge:Ridge", "Fit a ridge head to frozen features in closed form"),
        "weighted_ridge": Entry(
            "feddg.methods.closed_form.ridge:WeightedRidge", "Fit a class-weighted ridge head", version=2
        ),
        "ridge_fedavg": Entry(
            "feddg.methods.closed_form.ridge:RidgeThenFedAvg", "Run FedAvg from the weighted ridge head", version=2
        ),
        "heads_fedavg": Entry(
            "feddg.methods.closed_form.ensemble:HeadsThenFedAvg", "Fit an ensemble's two heads, and train its network"
        ),
        "zero_shot": Entry(
            "feddg.methods.closed_form.zero_shot:ZeroShot", "Classify by the classes' names, without training"
        ),
        "private_means": Entry(
            "feddg.methods.closed_form.private_means:PrivateMeans", "Fit a private nearest-mean head"
        ),
    },
)
